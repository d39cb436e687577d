site_name: tilewright
theme:
  name: material
  font: false
exclude_docs: "*.py"
validation:
  anchors: warn
markdown_extensions: [tables, pymdownx.superfences]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            separate_signature: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
nav:
  - index.md
  - Operations: [attention.md, functions.md, generation.md, linear-attention.md, matmul.md, layers.md, loss.md, moe.md, fp8.md, block-sparse.md, distributed.md]
  - Integrations: [integrations.md, lora.md, trainers.md, models.md, recipes.md]
  - Reference: [api.md, numerics.md, performance.md, benchmarks.md, limits.md, stability.md]
  - architecture.md
