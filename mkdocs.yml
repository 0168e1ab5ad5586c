site_name: fe
site_description: Train deep-learning models as a graph of keyed ops, on PyTorch or TensorFlow
use_directory_urls: false
exclude_docs: |
  _site.py
  __pycache__/
hooks: [docs/_site.py]
watch: [fe, tutorial, apphub, README.md]

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.indexes, navigation.tabs]
extra_css: [site.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            filters: public
            merge_init_into_class: true
            separate_signature: true
            show_root_toc_entry: false
            show_source: false
            docstring_options:
              warn_missing_types: false

validation:
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn
not_in_nav: |
  /*/**
  /[A-Z]*.md
  /pyproject.md

nav:
  - Start:
      - index.md
      - Install and overview: overview.md
      - migrating.md
  - Tutorials: # docs/_site.py lists the notebooks after this page.
      - tutorial/README.md
  - Examples: apphub/README.md
  - Manual:
      - Data: [data.md, shards.md, pipeline.md, numpy-ops.md, geometry.md]
      - The step: [network.md, tensor-ops.md, models.md, keras.md, slicers.md]
      - Training: [estimator.md, traces.md, metrics.md, resume.md, storage.md, search.md, command-line.md]
      - Scans, text and tables: [volumes.md, language-models.md, spark.md]
      - Speed and scale: [speed.md, devices.md, scale-out.md]
      - Looking into a run: [history.md, trackers.md, explanations.md]
      - Shipping: [predict.md, onnx.md, reports.md, test-reports.md, signing.md]
  - API: [] # docs/_site.py lists the packages.
  - Project: [limits.md, figures.md, formats.md, extending.md, architecture.md, contributing.md]
