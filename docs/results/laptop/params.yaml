profile: laptop
seed: 0
device: auto
kernels: true
experiments:
- linreg
- autoencoder
- resnet
optimizers:
- sgd
- hb
- nag
- asgd
- adam
margins:
  loss: 0.02
  error: 0.003
methods:
  sgd:
    label: SGD
    grids:
      autoencoder:
        lr:
        - 0.01
        - 0.03
        - 0.1
      resnet:
        lr:
        - 0.03
        - 0.1
        - 0.3
  hb:
    label: heavy ball
    grids:
      autoencoder:
        lr:
        - 0.003
        - 0.01
        momentum:
        - 0.5
        - 0.9
      resnet:
        lr:
        - 0.01
        - 0.03
        momentum:
        - 0.5
        - 0.9
  nag:
    label: Nesterov
    grids:
      autoencoder:
        lr:
        - 0.003
        - 0.01
        momentum:
        - 0.5
        - 0.9
      resnet:
        lr:
        - 0.01
        - 0.03
        momentum:
        - 0.5
        - 0.9
  asgd:
    label: ASGD
    grids:
      autoencoder:
        lr:
        - 0.003
        - 0.02
        kappa:
        - 100
        - 3000
        xi:
        - 10
      resnet:
        lr:
        - 0.01
        - 0.06
        kappa:
        - 100
        - 3000
        xi:
        - 10
  adam:
    label: Adam
    grids:
      autoencoder:
        lr:
        - 0.0003
        - 0.001
        - 0.003
      resnet:
        lr:
        - 0.001
        - 0.003
        - 0.01
  adamw:
    label: AdamW
    grids:
      autoencoder:
        lr:
        - 0.0003
        - 0.001
        - 0.003
      resnet:
        lr:
        - 0.001
        - 0.003
        - 0.01
  muon:
    label: Muon
    class: torch.optim.Muon
    fallback:
      class: torch.optim.AdamW
      lr_scale: 0.1
    grids:
      default:
        lr:
        - 0.003
        - 0.03
        momentum:
        - 0.8
        - 0.95
problems:
  text:
    class: own_problems.text.Text
    args:
      characters: 80000
      context: 32
      width: 48
      layers: 2
    variants:
      batch16:
        batch_size: 16
    epochs: 4
    seeds: 3
    tuning:
      trials: 10
      epochs: 1
      refine: 3
      confirm: 1
    clip: 1
linreg:
  distributions:
  - gaussian
  - discrete
  - discrete_printed
  - decoupled
  log2_kappa:
    from: 4
    to: 12
  protocol:
    steps_per_kappa: 5
    tuning_trials: 100
    converged_share: 1.0
    measured_trials: 10
  grids:
    sources:
      lr:
      - 0.1
      - 0.2
      - 0.3
      - 0.4
      - 0.5
      - 0.6
      - 0.7
      - 0.8
      - 0.9
      - 1.0
      momentum:
      - 0.0
      - 0.1
      - 0.2
      - 0.3
      - 0.4
      - 0.5
      - 0.6
      - 0.7
      - 0.8
      - 0.9
      xi_share:
      - 0.1
      - 0.2
      - 0.3
      - 0.4
      - 0.5
      - 0.6
      - 0.7
      - 0.8
      - 0.9
      - 1.0
    wide:
      lr:
      - 0.002
      - 0.0028
      - 0.004
      - 0.0056
      - 0.0079
      - 0.011
      - 0.016
      - 0.022
      - 0.032
      - 0.045
      - 0.063
      - 0.089
      - 0.13
      - 0.18
      - 0.25
      - 0.35
      - 0.5
      - 0.71
      - 1.0
      - 1.4
      - 2.0
      momentum:
      - 0.0
      - 0.37
      - 0.6
      - 0.75
      - 0.84
      - 0.9
      - 0.937
      - 0.96
      - 0.975
      - 0.984
      - 0.99
      - 0.9937
      - 0.996
      - 0.9975
      - 0.9984
      - 0.999
      xi_share:
      - 0.031
      - 0.044
      - 0.063
      - 0.088
      - 0.125
      - 0.18
      - 0.25
      - 0.35
      - 0.5
      - 0.71
      - 1.0
exact:
  distributions:
  - gaussian
  - discrete
  - decoupled
  log2_kappa:
    from: 4
    to: 20
  slope_over:
    from: 12
    to: 20
  minibatch:
    log2_kappa: 12
    batch_sizes:
    - 1
    - 2
    - 4
    - 8
    - 16
    - 32
    - 64
    - 128
    - 256
    - 512
    - 1024
    - 2048
    - 4096
    simulated:
    - 1
    - 8
    - 64
    - 512
    - 4096
    trials: 10
  directions:
  - stiff: 1
    flat: 1
  - stiff: 2
    flat: 1
  - stiff: 3
    flat: 1
  - stiff: 10
    flat: 1
  - stiff: 1
    flat: 20
  - stiff: 10
    flat: 10
autoencoder:
  widths:
  - 500
  - 250
  - 30
  variants:
    batch1:
      batch_size: 1
    batch8:
      batch_size: 8
resnet:
  weight_decay: 0.0005
  padding: 4
  validation_share: 0.1
  variants:
    decay8:
      batch_size: 8
      averaged_epochs: 1
    tuned128:
      batch_size: 128
      averaged_epochs: 1
replay:
  linreg:
    seeds: 10
    protocol:
      samples: 1000
      gradient: full_batch
      bias: true
      initial: pytorch
      optimum:
      - 0.5
      - 2
      loss: squared
      precision: fp32
      rate_at: lowest
    settings:
      gaussian:
        sgd:
          lr: 0.84
        hb:
          lr: 1
          momentum: 0.6
        nag:
          lr: 0.6
          momentum: 0.7
        asgd:
          lr: 0.6
          kappa_ratio: 3
          xi_share: 0.70710678
      discrete_printed:
        sgd:
          lr: 0.01
        hb:
          lr: 0.01
          momentum: 0.5
        nag:
          lr: 0.01
          momentum: 0.5
        asgd:
          lr: 0.1
          kappa_ratio: 2
          xi_share: 0.57735027
  autoencoder:
    subset: first
    shuffle: false
    last_batch: keep
    initial: pytorch
    measure: during_epoch
    settings:
      batch1:
        sgd:
          lr: 0.007
        hb:
          lr: 0.008
          momentum: 0.5
        nag:
          lr: 0.008
          momentum: 0.5
        asgd:
          lr: 0.01
          kappa: 100
          xi: 2.5
        adam:
          lr: 0.0001
      batch8:
        sgd:
          lr: 0.2
        hb:
          lr: 0.1
          momentum: 0.5
        nag:
          lr: 0.1
          momentum: 0.5
        asgd:
          lr: 0.1
          kappa: 100
          xi: 2.5
        adam:
          lr: 0.001
  resnet:
    validation_share: 0.2
    last_batch: keep
    initial: pytorch
    restart_optimizer: true
    statistics: running_at_full_scale
    schedules:
      fixed128:
        every: 4
        watch: train_loss
        min_fall: 0.01
        delay: 1
        from_untrained: false
        rates:
        - 0.27
        - 0.09
        - 0.03
        - 0.01
        momenta:
        - 0.97
        - 0.95
        - 0.9
        - 0.8
        - 0.5
        stop_at_last_rate: true
      decay128:
        every: 4
        watch: validation_error
        min_fall: 0.002
        delay: 1
        from_untrained: false
        divide_by: 2
        floor: 0.001
      decay8:
        every: 3
        watch: validation_error
        min_fall: 0.01
        delay: 1
        from_untrained: false
        divide_by: 5
        floor: 6.25e-05
    divide_by:
      decay8:
        adam: 10
    settings:
      fixed128:
        sgd:
          lr: 0.27
        hb:
          lr: 0.27
          momentum: 0.97
        nag:
          lr: 0.27
          momentum: 0.97
        asgd:
          lr: 0.27
          kappa: 1000
          xi: 10
      decay128:
        sgd:
          lr: 0.27
        asgd:
          lr: 0.27
          kappa: 1000
          xi: 10
      decay8:
        sgd:
          lr: 0.01
        hb:
          lr: 0.01
          momentum: 0.8
        nag:
          lr: 0.033
          momentum: 0.8
        asgd:
          lr: 0.01
          kappa: 1000
          xi: 5
        adam:
          lr: 0.001
    train_images: all
    test_images: all
    seeds: 1
    variants:
      decay128:
        batch_size: 128
      decay8:
        batch_size: 8
    epochs:
      decay128: 120
      decay8: 20
    averaged_epochs:
      decay128: 40
      decay8: 4
images:
  folder: images
  name: own images
  size: 32
  flip: true
quick:
  autoencoder:
    source: digits
    train_images: 1536
    test_images: 500
    epochs: 6
    seeds: 4
    tuning:
      trials: 12
      epochs: 2
      refine: 4
      confirm: 1
  resnet:
    source: digits
    train_images: 900
    test_images: 300
    statistics_images: 256
    depth: 8
    epochs:
      fixed128: 6
      decay128: 6
      decay8: 5
      tuned128: 5
    averaged_epochs:
      fixed128: 2
      decay128: 2
      decay8: 2
    seeds: 3
    tuning:
      trials: 6
      epochs: 2
      refine: 2
      confirm: 1
    precision: fp32
    threads: 1
laptop:
  autoencoder:
    source: mnist
    train_images: 10000
    test_images: all
    epochs: 30
    seeds: 5
    tuning:
      trials: 12
      epochs: 5
      refine: 8
      confirm: 1
  resnet:
    source: cifar10
    train_images: 4000
    test_images: 2000
    depth: 44
    epochs:
      fixed128: 16
      decay128: 16
      decay8: 8
      tuned128: 8
    averaged_epochs:
      fixed128: 5
      decay128: 5
      decay8: 2
    seeds: 4
    tuning:
      trials: 8
      epochs: 2
      refine: 4
      confirm: 1
    precision: fp32
    threads: 1
paper:
  autoencoder:
    source: mnist
    train_images: 10000
    test_images: all
    epochs: 30
    seeds: 10
    tuning:
      trials: 15
      epochs: 10
      refine: 14
      confirm: 3
  resnet:
    source: cifar10
    train_images: all
    test_images: all
    depth: 44
    epochs:
      fixed128: 120
      decay128: 120
      decay8: 20
      tuned128: 20
    averaged_epochs:
      fixed128: 40
      decay128: 40
      decay8: 4
    seeds: 3
    tuning:
      trials: 12
      epochs: 3
      refine: 8
      confirm: 2
    precision: fp32
    threads: 1
