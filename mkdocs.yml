site_name: jaxkern
site_description: Fused CUDA kernels for transformers, as JAX functions
site_dir: build/site
exclude_docs: "*.py*"

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.indexes, navigation.sections]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          # The source is parsed, so the site builds without jax or the kernels.
          paths: [.]
          options:
            allow_inspection: false
            extensions: [docs/prefer_functions.py]
            docstring_style: google
            docstring_section_style: list
            show_root_heading: true
            show_source: false
            separate_signature: true
            line_length: 88

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - index.md
  - Guide:
      - guide/install.md
      - guide/what-runs-where.md
      - guide/replacing.md
      - guide/migration.md
      - guide/flax.md
      - guide/equinox.md
      - guide/training.md
      - guide/current-models.md
      - guide/fp8.md
      - guide/experts.md
      - guide/fine-tuning.md
      - guide/inference.md
      - guide/quantization.md
      - guide/sharding.md
      - guide/ring-attention.md
  - Reference:
      - reference/index.md
      - reference/rules.md
      - reference/attention.md
      - reference/rowwise.md
      - reference/gemm.md
      - reference/loss.md
      - reference/pointwise.md
      - reference/kv-cache.md
      - reference/quantization.md
      - reference/inference.md
      - reference/interleaved.md
      - reference/flax.md
  - Benchmarks:
      - benchmarks/index.md
      - benchmarks/attention.md
      - benchmarks/rows.md
      - benchmarks/experts.md
      - benchmarks/fp8.md
      - benchmarks/inference.md
      - benchmarks/training.md
      - benchmarks/accuracy.md
  - Internals:
      - internals/architecture.md
      - internals/kernels.md
      - internals/gemm.md
      - internals/inference-kernels.md
      - internals/adding-an-operation.md
      - internals/testing.md
