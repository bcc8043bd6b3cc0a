name: digits
seed_everything: 0
plugins: []
trainer:
  accelerator: cpu
  strategy: auto
  devices: 1
  num_nodes: 1
  precision: null
  logger: false
  callbacks: null
  fast_dev_run: false
  max_epochs: 2
  min_epochs: null
  max_steps: -1
  min_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  limit_predict_batches: null
  overfit_batches: 0.0
  val_check_interval: null
  check_val_every_n_epoch: 1
  num_sanity_val_steps: 0
  log_every_n_steps: null
  enable_checkpointing: null
  enable_progress_bar: false
  enable_model_summary: false
  accumulate_grad_batches: 1
  gradient_clip_val: null
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  inference_mode: true
  use_distributed_sampler: false
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins: null
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  default_root_dir: null
  enable_autolog_hparams: true
  model_registry: null
model:
  class_path: rankpool.tasks.Classifier
  init_args:
    network: convnet
    network_options:
      widths:
      - 4
      - 8
      hidden: []
      batch_norm: true
    pool: max
    pool_options: null
    global_pool: null
    global_pool_options: null
    pool_lr: null
    scheduler_interval: epoch
    cuda_graph: true
data:
  class_path: rankpool.data.Digits
  init_args:
    val_fraction: 0.1
    root: data
    batch_size: 64
    split_seed: 0
    crop_padding: 0
    flip: false
    quarter_turns: false
    noise: 0.5
optimizer:
  class_path: torch.optim.Adam
  init_args:
    lr: 0.002
    betas:
    - 0.9
    - 0.999
    eps: 1.0e-08
    weight_decay: 0.0
    amsgrad: false
    foreach: null
    maximize: false
    capturable: false
    differentiable: false
    fused: null
    decoupled_weight_decay: false
lr_scheduler: null
finetune:
  start_epoch: null
  lr: 0.001
  pool_lr: 0.05
  weights_from: null
  pool_weights_from: null
wandb:
  project: null
  entity: null
  group: digits/s
  name: max seed 0
  tags: null
