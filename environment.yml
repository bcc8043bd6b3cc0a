# conda env create -f environment.yml
# conda activate rankpool
# scripts/install-learn2learn    (it takes pip flags that this file cannot hold)
name: rankpool
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pip
  - c-compiler # for learn2learn
  # All libraries come from pip: conda-forge's SciPy needs a newer libstdc++ than pip's torch loads.
  - pip:
      - --editable .[dev] # torch, lightning, torchmetrics, wandb and the rest: see pyproject.toml
      # What learn2learn needs.
      - gym
      - requests
      - scipy
      - tqdm
