"""Keys, modes, errors and seeds: what every other package builds on."""
