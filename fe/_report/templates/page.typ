// Draws the document in `sys.inputs`. Its strings are placed as text, and never evaluated.
#let data = json(bytes(sys.inputs.document))
#let (navy, grey, rule) = (rgb("#1f3a5f"), rgb("#566173"), rgb("#d5dbe4"))
#let tones = (
  good: (rgb("#14622f"), rgb("#e1f4e7")),
  bad: (rgb("#a01c1c"), rgb("#fde7e7")),
  warn: (rgb("#7a4d00"), rgb("#fff2d4")),
  plain: (rgb("#3b4656"), rgb("#eef2f7")),
)

// An empty box lets a line break inside a long word, and adds no character to text that is copied.
#let long-word = regex("\S{19,}")
#let piece = regex("[\w--_]{1,16}[^\w\s]?_?|\S")
#let wrapped(string) = {
  let done = 0
  for word in string.matches(long-word) {
    string.slice(done, word.start)
    word.text.matches(piece).map(found => found.text).intersperse(box()).sum()
    done = word.end
  }
  string.slice(done)
}
#let mono(string) = text(font: "DejaVu Sans Mono", size: 7.3pt, wrapped(string))
#let badge(item, size: 8.5pt) = {
  let (ink, paper) = tones.at(item.tone)
  box(fill: paper, radius: 4pt, inset: (x: 5pt), outset: (y: 2.5pt), text(size, ink, weight: "bold", wrapped(item.text)))
}
#let cell(item) = if type(item) == str { wrapped(item) } else if item.kind == "Badge" { badge(item) } else { mono(item.text) }

#let picture(svg) = layout(room => {
  let size = measure(image(bytes(svg), format: "svg"))
  let factor = calc.min(1, room.width / size.width, 225mm / size.height)
  align(center, image(bytes(svg), format: "svg", width: size.width * factor))
})

#let draw(item, level) = if item.kind == "Section" {
  heading(level: level, wrapped(item.title))
  for inner in item.blocks { draw(inner, level + 1) }
} else if item.kind == "Paragraph" {
  if item.tone == none { par(wrapped(item.text)) } else {
    let (ink, paper) = tones.at(item.tone)
    block(width: 100%, fill: paper, stroke: (left: 2.5pt + ink), inset: 7pt, text(ink, wrapped(item.text)))
  }
} else if item.kind == "Facts" {
  table(columns: (1fr, 3fr), ..item.rows.map(((name, value)) => (text(grey, wrapped(name)), cell(value))).flatten())
} else if item.kind == "Table" {
  table(
    columns: item.widths.map(width => width * 1fr),
    align: (x, _) => if x in item.numeric { right } else { left },
    fill: (_, y) => if y == 0 { rgb("#eef2f7") },
    table.header(..item.header.map(name => strong(wrapped(name)))),
    ..item.rows.flatten().map(cell),
  )
} else if item.kind == "Code" {
  block(width: 100%, fill: rgb("#f6f8fa"), inset: 7pt, radius: 2pt, mono(item.text))
} else if item.kind == "Figure" {
  let strips = if item.pieces == () { (item.svg,) } else { item.pieces }
  block(width: 100%, {
    for (index, svg) in strips.enumerate(start: 1) {
      block(width: 100%, spacing: 0pt, breakable: false, sticky: index == strips.len() and item.caption != "", picture(svg))
    }
    if item.caption != "" { block(width: 100%, above: 6pt, align(center, text(8.5pt, grey, wrapped(item.caption)))) }
  })
}

#set document(title: data.title)
#set text(font: "Libertinus Serif", size: 10pt, fill: rgb("#1c2430"), hyphenate: false, ligatures: false)
#set page(paper: "a4", margin: (x: 18mm, top: 18mm, bottom: 22mm), footer: context text(8pt, grey, grid(
  columns: (1fr, auto),
  gutter: 12pt,
  wrapped(data.footer),
  [Page #counter(page).display("1 of 1", both: true)],
)))
#set table(stroke: (_, _) => (bottom: 0.4pt + rule), inset: (x: 4pt, y: 4pt))
#show table: set text(9pt)
#show heading.where(level: 1): set heading(numbering: "1")
#show heading.where(level: 1): it => block(
  width: 100%, above: 20pt, below: 9pt, sticky: true, stroke: (bottom: 0.6pt + rule), inset: (bottom: 5pt), text(navy, it),
)
#show heading.where(level: 3): set text(grey)

#block(width: 100%, stroke: (bottom: 2pt + navy), inset: (bottom: 10pt), {
  grid(
    columns: (1fr, auto),
    gutter: 12pt,
    align: horizon,
    text(21pt, navy, weight: "bold", wrapped(data.title)),
    if data.status != none { badge(data.status, size: 11pt) },
  )
  text(grey, wrapped(data.subtitle))
})
#for section in data.sections { draw(section, 1) }
