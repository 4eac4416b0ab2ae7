site_name: abreast
site_dir: build/site
strict: true
use_directory_urls: false
exclude_docs: "*.py"
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }
markdown_extensions: [pymdownx.highlight, pymdownx.superfences, { toc: { permalink: true } }]
validation: { anchors: warn, omitted_files: warn, unrecognized_links: warn }
nav:
  - README.md
  - Tutorial: [tutorial/first-run.md]
  - Guides:
      - guides/recipes.md
      - guides/evaluate.md
      - guides/resume.md
      - guides/rescue.md
      - guides/object-stores.md
      - guides/lengths.md
      - guides/shards.md
      - guides/shard-optimizer.md
      - guides/shard-model.md
      - guides/lightning.md
      - guides/transformers.md
      - guides/clusters.md
      - guides/debug.md
      - guides/migrating.md
  - Reference:
      - reference/api.md
      - reference/commands.md
      - reference/launchers.md
      - reference/loop.md
      - reference/data.md
      - reference/collectives.md
      - reference/exactness.md
      - reference/gpus.md
      - reference/checkpoints.md
      - reference/checkpoint-format.md
      - reference/failures.md
      - reference/security.md
      - reference/drop-ins.md
      - reference/devices.md
      - reference/performance.md
      - reference/peers.md
      - reference/platforms.md
