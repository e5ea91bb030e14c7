site_name: dualutils
site_description: Training utilities with one API, and the same numbers, for PyTorch and JAX.
site_dir: build/site
strict: true
use_directory_urls: false  # So that the site opens from disk, without a server.
exclude_docs: site/*.py
not_in_nav: files/*
hooks: [docs/site/pages.py]
extra_css: [site/style.css]

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.top, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default, primary: teal}
    - {media: "(prefers-color-scheme: dark)", scheme: slate, primary: teal}

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - md_in_html
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_section_style: list
            docstring_options: {returns_named_value: false, returns_multiple_items: false, warn_missing_types: false}
            extensions: [docs/site/doctests.py]
            filters: ["!^_", "^__call__$"]
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            show_symbol_type_heading: true

# docs/site/pages.py adds the first page, the reference and the examples.
nav:
  - index.md
  - tour.md
  - Guides:
      - run.md
      - backends.md
      - port.md
      - ema.md
      - language-models.md
      - logits.md
      - metrics.md
      - plot.md
      - curriculum.md
      - imbalance.md
      - tokens.md
      - generative.md
      - distributed.md
      - checkpoint.md
      - flax.md
      - trainers.md
      - testing.md
      - compat.md
  - Project:
      - benchmarks.md
      - checkpoint-format.md
      - architecture.md
