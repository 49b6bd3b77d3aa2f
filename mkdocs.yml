site_name: replaybank
site_description: Replay buffers, rollouts and offline datasets for reinforcement learning, in NumPy and pure JAX
strict: true
# So that the built site also opens from disk.
use_directory_urls: false

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer, toc.follow]

extra_css: [style.css]

nav:
  - Quick start: index.md
  - Moving from another buffer: migration.md
  - Examples: examples.md
  - Storing and sampling:
      - Items and steps: replay.md
      - Episode ends: episodes.md
      - Environments: environments.md
      - Sequences: sequences.md
      - Chunks: chunks.md
      - Several agents: agents.md
      - Rollouts: rollouts.md
      - Priorities and recency: priorities.md
      - Hindsight: hindsight.md
      - Mixtures: mixtures.md
  - Frameworks:
      - JAX: jax.md
      - PyTorch on the GPU: gpu-simulators.md
      - PyTorch with host buffers: pytorch.md
      - Stable-Baselines3: stable-baselines3.md
  - Keeping data:
      - Checkpoints: checkpoints.md
      - Datasets: datasets.md
      - Robot data: robot-data.md
      - Command line: command-line.md
  - Scaling up:
      - Threads: threads.md
      - Compression: compression.md
      - Larger than memory: memory-maps.md
      - Several devices: devices.md
      - Ray: distributed.md
  - Reference:
      - API: api.md
      - Input rules: inputs.md
      - Checkpoint format: checkpoint-format.md
      - Limits: limits.md
      - Benchmarks: benchmarks.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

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
          paths: [src]
          options:
            docstring_section_style: list
            filters: ["!^_", "^__(len|iter|getitem)__$"]
            heading_level: 3
            inherited_members: true
            line_length: 88
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
