# All parameters of the study. Edit it and run `dvc repro`, or try a value with
# `dvc exp run -S key=value`. docs/parameters.md explains each key.

profile: quick # the sizes to use: quick, laptop or paper (at the end of this file)
seed: 0
device: auto # auto, cpu or cuda
kernels: true # false trains in plain PyTorch
experiments: [linreg, autoencoder, resnet] # what runs: these, and any of `problems`
optimizers: [sgd, hb, nag, asgd, adam, adamw]
margins: {loss: 0.02, error: 0.003} # equivalence margins: 2% of a loss, 0.3 points of an error rate

methods: # an entry runs once `optimizers` lists it; the tuner refines and extends its grids
  sgd:
    label: SGD # as tables and figures show it
    grids:
      autoencoder: {lr: [0.01, 0.03, 0.1]}
      resnet: {lr: [0.03, 0.1, 0.3]}
  hb:
    label: heavy ball
    grids:
      autoencoder: {lr: [0.003, 0.01], momentum: [0.5, 0.9]}
      resnet: {lr: [0.01, 0.03], momentum: [0.5, 0.9]}
  nag:
    label: Nesterov
    grids:
      autoencoder: {lr: [0.003, 0.01], momentum: [0.5, 0.9]}
      resnet: {lr: [0.01, 0.03], momentum: [0.5, 0.9]}
  asgd: # Accelerated SGD, not the Averaged SGD of torch.optim.ASGD
    label: ASGD
    grids:
      autoencoder: {lr: [0.003, 0.02], kappa: [100, 3000], xi: [10]}
      resnet: {lr: [0.01, 0.06], kappa: [100, 3000], xi: [10]}
  adam: # its betas are tuned too
    label: Adam
    grids:
      autoencoder: {lr: [0.0003, 0.001, 0.003]}
      resnet: {lr: [0.001, 0.003, 0.01]}
  adamw: # and so is its weight decay
    label: AdamW
    grids:
      autoencoder: {lr: [0.0003, 0.001, 0.003]}
      resnet: {lr: [0.001, 0.003, 0.01]}
  muon: # runs once it is in `optimizers`; AdamW trains all but the hidden layers' matrices
    label: Muon
    class: torch.optim.Muon
    fallback: {class: torch.optim.AdamW, lr_scale: 0.1}
    grids:
      default: {lr: [0.003, 0.03], momentum: [0.8, 0.95]}

problems: # your own models and data; see docs/own-problem.md
  text: # an example: dvc exp run -S 'experiments=[text]'
    class: own_problems.text.Text
    args: {characters: 80000, context: 32, width: 48, layers: 2}
    variants: {batch16: {batch_size: 16}}
    epochs: 4
    seeds: 3
    tuning: {trials: 10, epochs: 1, refine: 3, confirm: 1}
    clip: 1

linreg: # simulated, always at full scale
  distributions: [gaussian, discrete, discrete_printed, decoupled]
  log2_kappa: {from: 4, to: 12}
  protocol:
    steps_per_kappa: 5
    tuning_trials: 100
    converged_share: 1.0 # the fraction of a grid point's trials that must converge
    measured_trials: 10
  grids: # each optimizer takes the axes that it has; xi_share is xi / sqrt(kappa)
    sources: {lr: [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0],
              momentum: [0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9],
              xi_share: [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0]}
    wide: {lr: [0.002, 0.0028, 0.004, 0.0056, 0.0079, 0.011, 0.016, 0.022, 0.032, 0.045, 0.063,
                0.089, 0.13, 0.18, 0.25, 0.35, 0.5, 0.71, 1.0, 1.4, 2.0],
           momentum: [0.0, 0.37, 0.6, 0.75, 0.84, 0.9, 0.937, 0.96, 0.975, 0.984, 0.99, 0.9937,
                      0.996, 0.9975, 0.9984, 0.999],
           xi_share: [0.031, 0.044, 0.063, 0.088, 0.125, 0.18, 0.25, 0.35, 0.5, 0.71, 1.0]}

exact: # the expected loss, with each optimizer at its optimal hyperparameters
  distributions: [gaussian, discrete, decoupled]
  log2_kappa: {from: 4, to: 20}
  slope_over: {from: 12, to: 20}
  minibatch: {log2_kappa: 12, batch_sizes: [1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096],
              simulated: [1, 8, 64, 512, 4096], trials: 10}
  directions: [{stiff: 1, flat: 1}, {stiff: 2, flat: 1}, {stiff: 3, flat: 1}, {stiff: 10, flat: 1},
               {stiff: 1, flat: 20}, {stiff: 10, flat: 10}]

autoencoder:
  widths: [500, 250, 30]
  variants: # with no `schedule` or `start`, the learning rate warms up and anneals to zero
    batch1: {batch_size: 1}
    batch8: {batch_size: 8}
    batch64: {batch_size: 64}
    batch512: {batch_size: 512, trial_epochs: 30} # a shorter trial has too few steps to learn

resnet:
  weight_decay: 0.0005
  padding: 4 # pixels around an image, for the random crop
  validation_share: 0.1
  variants: # sgd, hb, nag and asgd run untuned from a `start`; any other optimizer is tuned
    fixed128:
      batch_size: 128
      start: {lr: 0.27, momentum: 0.97}
      schedule: {every: 4, watch: validation_loss, min_fall: 0.01,
                 rates: [0.27, 0.09, 0.03, 0.01], momenta: [0.97, 0.95, 0.9, 0.8, 0.5]}
    decay128:
      batch_size: 128
      start: {lr: 0.27, momentum: 0.5}
      schedule: {every: 4, watch: validation_error, min_fall: 0.002, divide_by: 2, floor: 0.001}
    # The fair comparison: tuned for every optimizer, annealed, and judged by the last epoch.
    decay8: {batch_size: 8, averaged_epochs: 1}
    tuned128: {batch_size: 128, averaged_epochs: 1}

replay: # what Kumar and Varshney ran, for the variants and optimizers above that `settings` lists
  linreg: # a trailing comment gives the value in our own protocol
    seeds: 10
    protocol:
      samples: 1000
      gradient: full_batch # fresh_sample
      bias: true # false
      initial: pytorch # zero
      optimum: [0.5, 2] # random
      loss: squared # half_squared
      precision: fp32 # fp64
      rate_at: lowest # last
    settings: # asgd's long-step ratio is kappa_ratio * kappa, and its xi is xi_share times the square root of that
      gaussian:
        sgd: {lr: 0.84}
        hb: {lr: 1, momentum: 0.6}
        nag: {lr: 0.6, momentum: 0.7}
        asgd: {lr: 0.6, kappa_ratio: 3, xi_share: 0.70710678}
      discrete_printed:
        sgd: {lr: 0.01}
        hb: {lr: 0.01, momentum: 0.5}
        nag: {lr: 0.01, momentum: 0.5}
        asgd: {lr: 0.1, kappa_ratio: 2, xi_share: 0.57735027}
  autoencoder:
    subset: first # random
    shuffle: false # true
    last_batch: keep # drop
    initial: pytorch # sparse
    measure: during_epoch # after_epoch
    settings:
      batch1:
        sgd: {lr: 0.007}
        hb: {lr: 0.008, momentum: 0.5}
        nag: {lr: 0.008, momentum: 0.5}
        asgd: {lr: 0.01, kappa: 100, xi: 2.5}
        adam: {lr: 0.0001}
      batch8:
        sgd: {lr: 0.2}
        hb: {lr: 0.1, momentum: 0.5}
        nag: {lr: 0.1, momentum: 0.5}
        asgd: {lr: 0.1, kappa: 100, xi: 2.5}
        adam: {lr: 0.001}
  resnet:
    validation_share: 0.2 # 0.1
    last_batch: keep # drop
    initial: pytorch # he
    restart_optimizer: true # false
    statistics: running_at_full_scale # measured
    schedules: # ours have delay 0, from_untrained true and stop_at_last_rate false
      fixed128: {every: 4, watch: train_loss, min_fall: 0.01, delay: 1, from_untrained: false,
                 rates: [0.27, 0.09, 0.03, 0.01], momenta: [0.97, 0.95, 0.9, 0.8, 0.5],
                 stop_at_last_rate: true}
      decay128: {every: 4, watch: validation_error, min_fall: 0.002, delay: 1, from_untrained: false,
                 divide_by: 2, floor: 0.001}
      decay8: {every: 3, watch: validation_error, min_fall: 0.01, delay: 1, from_untrained: false,
               divide_by: 5, floor: 0.0000625}
    divide_by: {decay8: {adam: 10}} # overrides the schedule's divide_by
    settings: # their "Adam" at batch 128 is a second run of asgd, so there is none to replay
      fixed128:
        sgd: {lr: 0.27}
        hb: {lr: 0.27, momentum: 0.97}
        nag: {lr: 0.27, momentum: 0.97}
        asgd: {lr: 0.27, kappa: 1000, xi: 10}
      decay128:
        sgd: {lr: 0.27}
        hb: {lr: 0.27, momentum: 0.5}
        nag: {lr: 0.27, momentum: 0.5}
        asgd: {lr: 0.27, kappa: 1000, xi: 10}
      decay8:
        sgd: {lr: 0.01}
        hb: {lr: 0.01, momentum: 0.8}
        nag: {lr: 0.033, momentum: 0.8}
        asgd: {lr: 0.01, kappa: 1000, xi: 5}
        adam: {lr: 0.001}

images: # your own, for `source: folder`
  folder: images
  name: own images # shown on figures and tables
  size: 32 # side length in pixels
  flip: true # random horizontal flips; false if mirroring changes the class, as with text

quick: # minutes on two cores, with no network
  autoencoder:
    source: digits # digits, mnist, fashion_mnist, cifar10 or folder
    train_images: 1536
    test_images: 500
    epochs: 6
    seeds: 4
    tuning: {trials: 12, epochs: 2, refine: 4, confirm: 1} # short trials; full-length trials; candidates rerun on two more seeds
  resnet:
    source: digits
    train_images: 900 # includes the validation split
    test_images: 300
    statistics_images: 256 # BatchNorm's statistics are measured on these; 1,024 by default
    depth: 8
    epochs: {fixed128: 6, decay128: 6, decay8: 5, tuned128: 5}
    averaged_epochs: {fixed128: 2, decay128: 2, decay8: 2}
    seeds: 3
    tuning: {trials: 6, epochs: 2, refine: 2, confirm: 1}
    precision: fp32 # or bf16
    threads: 1 # for each run; runs share the cores

laptop: # hours on two cores
  autoencoder:
    source: mnist
    train_images: 10000
    test_images: all
    epochs: 30
    seeds: 5
    tuning: {trials: 12, epochs: 5, refine: 10, confirm: 2}
  resnet:
    source: cifar10
    train_images: 4000
    test_images: 1000
    depth: 44
    epochs: {fixed128: 16, decay128: 16, decay8: 8, tuned128: 8}
    averaged_epochs: {fixed128: 5, decay128: 5, decay8: 2}
    seeds: 3
    tuning: {trials: 8, epochs: 2, refine: 4, confirm: 1}
    precision: fp32
    threads: 1

paper: # Kumar and Varshney's full scale; the ResNet needs a GPU
  autoencoder:
    source: mnist
    train_images: 10000
    test_images: all
    epochs: 30
    seeds: 10
    tuning: {trials: 15, epochs: 10, refine: 14, confirm: 3}
  resnet:
    source: cifar10
    train_images: all
    test_images: all
    depth: 44
    epochs: {fixed128: 120, decay128: 120, decay8: 20, tuned128: 20}
    averaged_epochs: {fixed128: 40, decay128: 40, decay8: 4}
    seeds: 3
    tuning: {trials: 12, epochs: 3, refine: 8, confirm: 2}
    precision: fp32
    threads: 1
