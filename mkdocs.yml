site_name: replaybank
site_description: Replay buffers, rollouts and offline datasets for reinforcement learning, in NumPy, JAX and PyTorch
strict: true
# So that the built site also opens from disk.
use_directory_urls: false

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer, toc.follow]

extra_css: [style.css]

nav:
  - Get started:
      - Quick start: index.md
      - Choosing a runtime: runtimes.md
      - Moving from another buffer: migration.md
      - Recipes: recipes.md
      - Examples: examples.md
  - Store experience:
      - Steps and items: replay.md
      - Episode ends: episodes.md
      - Environments: environments.md
      - Several agents: agents.md
  - Draw batches:
      - Priorities and recency: priorities.md
      - Choosing steps: choosing-steps.md
      - Sequences: sequences.md
      - Action chunks: chunks.md
      - Goals: hindsight.md
      - Mixing buffers: mixtures.md
      - On-policy rollouts: rollouts.md
  - Use your framework:
      - JAX: jax.md
      - PyTorch on the GPU: gpu-simulators.md
      - PyTorch with host buffers: pytorch.md
      - Stable-Baselines3: stable-baselines3.md
  - Save and load data:
      - Checkpoints: checkpoints.md
      - Offline datasets: datasets.md
      - Robot data: robot-data.md
      - Command line: command-line.md
  - Scale up:
      - Compression: compression.md
      - Larger than memory: memory-maps.md
      - Threads: threads.md
      - Several processes: processes.md
      - Several JAX devices: devices.md
      - Ray: distributed.md
  - Look something up:
      - API: api.md
      - Input rules: inputs.md
      - Limits: limits.md
      - Checkpoint format: checkpoint-format.md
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

hooks: [scripts/api_reference.py]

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
