# Stage `configure` checks the settings, and writes each later stage's parameters and input hashes
# to build/settings.json. Through that file, DVC sees changes to the model, data, conf/ and library.
# If a stage of yours makes the model or the data, `configure` runs it first.
stages:
  configure:
    cmd: python stages/configure.py
    always_changed: true
    params:
      - params.yaml:
    outs:
      - build/settings.json

  preprocess:
    cmd: python stages/preprocess.py
    params:
      - build/settings.json: [preprocess]
    outs:
      - build/prepared

  calibrate:
    cmd: python stages/calibrate.py
    deps:
      - build/prepared
    params:
      - build/settings.json: [calibrate]
    outs:
      - build/calibrated

  quantize:
    cmd: python stages/quantize.py
    deps:
      - build/prepared
      - build/calibrated
    params:
      - build/settings.json: [quantize]
    outs:
      - build/quantized

  evaluate:
    cmd: python stages/evaluate.py
    deps:
      - build/prepared
      - build/calibrated
      - build/quantized
    params:
      - build/settings.json: [evaluate]
    outs:
      - models/report

  export:
    cmd: python stages/export.py
    deps:
      - build/prepared
      - build/calibrated
      - build/quantized
      - models/report/evaluation.json
      - models/report/stage.json
    params:
      - build/settings.json: [export]
    outs:
      # `persist` keeps the last export if the accuracy gate refuses the new model.
      - models/export:
          persist: true

metrics:
  - models/report/metrics.json

plots:
  - models/report/layers.csv:
      x: layer
      y: sqnr_db
      title: SQNR layer by layer
