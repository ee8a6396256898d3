site_name: samebits
site_description: Training that gives the same bits on any CPU, on NumPy, PyTorch and JAX.
strict: true
exclude_docs: "*.py"
theme: readthedocs
markdown_extensions:
  - toc:
      permalink: true
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_root_heading: true
            show_source: false
nav:
  - A tour: index.md
  - A guide by symptom: symptoms.md
  - Reproducible runs:
      - Any PyTorch script: reproducible.md
      - Any JAX function: reproducible_jax.md
      - Any number of processes: micro_batches.md
      - Checkpoints: checkpoints.md
      - Commands: commands.md
      - GPUs: gpu.md
  - Functions:
      - Functions and their gradients: functions.md
      - Products, convolution, attention: products.md
      - Policies and autocast: policies.md
  - Optimizers:
      - Options, scaling, clipping: optimizers.md
      - Choosing a recipe: recipes.md
      - Schedules and plateau: schedules.md
      - Muon, Adafactor, LAMB: muon.md
      - An average of the weights: ema.md
      - Your own rule: rules.md
  - In your stack:
      - PyTorch optimizers: torch.md
      - JAX and optax: jax.md
      - Sharded optimizers: distributed.md
      - Trainer, Lightning, Flax: stacks.md
      - Moving from other libraries: migrating.md
  - Measurements:
      - Benchmarks: benchmarks.md
      - A fine-tune: finetune.md
  - Reference:
      - Glossary: glossary.md
      - API: api.md
      - Operations under reproducible: operations.md
      - The arithmetic: arithmetic.md
      - Arrays, threads, signals: arrays.md
      - Architecture: architecture.md
validation:
  anchors: warn
