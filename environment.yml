# conda env create -f environment.yml
# conda activate rankpool
# scripts/install-learn2learn
name: rankpool
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pip
  # learn2learn's needs. It takes pip flags that this file cannot hold, hence the script.
  - c-compiler
  - requests
  - scipy
  - tqdm
  - pip:
      - gym
      - --editable .[dev] # torch, lightning, torchmetrics, wandb and the rest: see pyproject.toml
