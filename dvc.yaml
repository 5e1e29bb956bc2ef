# plan → subsample → tune → train → plot, fit_slopes ┐
#                  → replay → plot_replay ──────────→ report
#
# `plan` validates params.yaml and writes a job file for each later stage. A job file holds the
# stage's parameters and a digest of the code that the stage imports, without comments. So a stage
# depends on its job file and its inputs, and reruns only when one of those changes.
#
# `exec` leaves no shell between DVC and a stage, so that the stage notices when DVC is killed.
# `persist` keeps DVC from deleting a directory that may hold a user's files. The stage removes its
# own stale files.
stages:
  plan:
    cmd: exec python -m stages.plan
    params:
      - params.yaml:
    deps:
      - data
      - ${images.folder}
      - own_optimizers
      - own_problems
      - src/sgdlab
      - stages
    outs:
      - runs/jobs
      - runs/planned: {cache: false}
      - results/index.json: {cache: false, persist: true}

  subsample:
    matrix:
      experiment: ${experiments}
    cmd: exec python -m stages.subsample ${item.experiment}
    deps:
      - runs/jobs/subsample/${item.experiment}.json
      - ${images.folder}
    outs: # never pushed, since they may hold the user's images
      - runs/data/${item.experiment}/study.npz: {push: false}
      - runs/data/${item.experiment}/replay.npz: {push: false}

  tune:
    matrix:
      experiment: ${experiments}
      optimizer: ${optimizers}
    cmd: exec python -m stages.tune ${item.experiment} ${item.optimizer}
    deps:
      - runs/jobs/train/${item.experiment}/${item.optimizer}.json
      - runs/data/${item.experiment}/study.npz
    outs:
      - runs/tuning/${item.experiment}/${item.optimizer}.json

  train:
    matrix:
      experiment: ${experiments}
      optimizer: ${optimizers}
    cmd: exec python -m stages.train ${item.experiment} ${item.optimizer}
    deps:
      - runs/jobs/train/${item.experiment}/${item.optimizer}.json
      - runs/data/${item.experiment}/study.npz
      - runs/tuning/${item.experiment}/${item.optimizer}.json
    outs:
      - runs/train/${item.experiment}/${item.optimizer}.json

  plot:
    matrix:
      experiment: ${experiments}
    cmd: exec python -m stages.plot ${item.experiment}
    deps:
      - runs/jobs/plot/${item.experiment}.json
      - runs/train/${item.experiment}
    metrics:
      - metrics/${item.experiment}.json: {cache: false}
    outs:
      - results/${item.experiment}: {cache: false, persist: true}
      - metrics/${item.experiment}: {cache: false, persist: true}
      - plots/${item.experiment}: {cache: false, persist: true}
      - runs/sections/${item.experiment}.json

  fit_slopes:
    cmd: exec python -m stages.fit_slopes
    deps:
      - runs/jobs/fit_slopes.json
      - results/linreg
    metrics:
      - metrics/linreg_wide.json: {cache: false}
      - metrics/exact.json: {cache: false}
    outs:
      - metrics/linear: {cache: false, persist: true}
      - plots/linear: {cache: false, persist: true}
      - runs/sections/linear.json

  replay:
    matrix:
      experiment: ${experiments}
    cmd: exec python -m stages.replay ${item.experiment}
    deps:
      - runs/jobs/replay/${item.experiment}.json
      - runs/data/${item.experiment}/replay.npz
    outs:
      - runs/replay/${item.experiment}.json

  plot_replay:
    cmd: exec python -m stages.plot_replay
    deps:
      - runs/jobs/plot_replay.json
      - runs/replay
      - src/sgdlab/reproduction/authors-resnet-curves.csv
    metrics:
      - metrics/replay.json: {cache: false}
    outs:
      - results/replay: {cache: false, persist: true}
      - metrics/replay: {cache: false, persist: true}
      - plots/replay: {cache: false, persist: true}
      - runs/sections/replay.json

  report:
    cmd: exec python -m stages.report
    deps:
      - runs/jobs/report.json
      - runs/sections
      - results
      - plots
      - src/sgdlab/report/templates
    outs:
      - report: {cache: false, persist: true}

plots:
  - Linear regression:
      template: stages/templates/rates.json
      x: kappa
      y: {plots/linear/rates.csv: steps}
      y_label: 1/rate (steps)
  - Autoencoder training loss:
      template: stages/templates/curves.json
      x: epoch
      y: {plots/autoencoder/curves.csv: train_loss}
      y_label: squared error per image
  - ResNet validation loss:
      template: stages/templates/curves.json
      x: epoch
      y: {plots/resnet/curves.csv: validation_loss}
      y_label: cross entropy (nats)
  - ResNet test error:
      template: stages/templates/curves.json
      x: epoch
      y: {plots/resnet/curves.csv: test_error}
      y_label: share of images
