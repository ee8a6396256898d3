site_name: samebits
site_description: Mixed-precision training that gives the same bits on NumPy, PyTorch and JAX.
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
  - Any PyTorch script: reproducible.md
  - Any JAX function: reproducible_jax.md
  - Any number of processes: micro_batches.md
  - Choosing a recipe: recipes.md
  - Parts:
      - Optimizers: optimizers.md
      - Scaling, clipping, accumulation: step.md
      - Muon, Adafactor, LAMB: muon.md
      - An average of the weights: ema.md
      - Your own rule: rules.md
      - Schedules and plateau: schedules.md
      - Functions and gradients: functions.md
      - Products, convolution, attention: products.md
      - Softmax and cross-entropy: softmax.md
      - Policies and autocast: policies.md
      - Arrays, modes, interruptions: arrays.md
      - Checkpoints: checkpoints.md
      - Commands: commands.md
  - In your stack:
      - PyTorch: torch.md
      - Editing groups and state: editing.md
      - JAX and optax: jax.md
      - Several processes: distributed.md
      - Trainer, Lightning, Flax: stacks.md
      - GPUs: gpu.md
      - Moving from other libraries: migrating.md
  - Measurements:
      - Benchmarks: benchmarks.md
      - A fine-tune: finetune.md
  - Reference:
      - The arithmetic: arithmetic.md
      - Operations under reproducible: operations.md
      - Glossary: glossary.md
      - API: api.md
      - Architecture: architecture.md
