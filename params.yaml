# Every setting of the pipeline. docs/configuration.md explains each one.

model:
  path: models/fashion.onnx  # a float model, or hf://owner/repo/file.onnx
  pin: null                  # inputs that become constants, such as {sr: 16000}
  states: null               # outputs that are the next run's inputs, such as {stateN: state}

data:
  # Each is a folder, a table, list or text file, a glob, a data.yaml, or an .npy or .npz file.
  calibration: data/fashion/calibration
  evaluation: data/fashion/evaluation  # null splits the calibration data
  tuning: null                         # null takes a share of the calibration data
  classes: null                        # the model's class names; null sorts the class folders
  # A CSV, a COCO file, or a folder of YOLO files, masks or targets. null looks for them, and
  # none takes no labels.
  calibration_labels: null
  evaluation_labels: null
  tuning_labels: null
  label_offset: 0                      # 1 for a model whose first class is a background
  normalized: true                     # false if arrays and dumps are pixels for the recipe
  skip_broken: false
  max_calibration: 512
  max_evaluation: 5000
  max_tuning: 512
  calibration_share: 0.5               # of the data, when evaluation is null
  seed: 0

recipe: fashion  # auto reads the model's own files; or one in conf/recipe/: imagenet, yolox, ...

# Overrides of the recipe's fields. null keeps the recipe's value.
preprocess:
  resize: null         # crop, squash, stretch, letterbox, fit, within, closest, none
  size: null           # [height, width]; the model's own size needs no setting
  default_size: null
  crop_fraction: null
  resize_to: null      # if the picture is then cropped or padded to size
  pad_at: null         # centre, top_left
  pad_value: null      # from 0 to 255, mean, mirror
  pad_multiple: null
  multiple_of: null
  size_rounding: null  # nearest, half_up, down, torchvision, transformers, transformers_up
  interpolation: null  # nearest, bilinear, bicubic, area, lanczos
  antialias: null
  color: null          # rgb, bgr, grey
  background: null     # white, under transparent pixels
  layout: null         # auto, nchw, nhwc
  dump_layout: null    # of raw pixel dumps; auto is the model's
  bit_depth: null      # such as 12, to keep the levels of 16-bit files; 32 for floats from 0 to 1
  divisor: null        # the input is (pixel / divisor - mean) / std
  mean: null
  std: null
  decoder: null        # none, yolox, yolov5, yolov8, end2end, detr, rtdetr
  # classification, detection, segmentation, picture, depth, embedding, language, speech
  task: null
  tokenizer: null      # the path of a tokenizer.json that is not beside the model
  max_tokens: null
  sample_rate: null
  standardize: null    # each recording to a mean of 0 and a variance of 1
  function: null       # file.py:function, in place of the recipe

calibrate:
  providers: [auto]    # CUDA if there is one, else the CPU
  equalize: auto       # auto, weights, none
  smooth: auto         # auto, always, none
  smooth_alpha: null   # null searches it for each layer

target: x86  # x86, x86-vnni, arm64, tensorrt, npu, qnn, rknn, openvino, openvino-vnni

quantize:
  effort: standard         # fast, standard, best
  method: mse              # minmax, average, percentile, entropy, mse
  percentile: 99.999
  mode: auto               # auto, static, dynamic, weights, float
  format: qdq              # qdq, qoperator
  per_channel: true
  activation_dtype: auto   # auto, uint8, int8, uint16, int16, float8
  activation_symmetric: false
  weight_dtype: int8       # int8, uint8, float8; in mode weights also int4
  weight_symmetric: true
  block_size: null         # in mode weights; null is 32 for int4, and no blocks for 8 bits
  power_of_two: false      # scales, for target npu
  float_dtype: float32     # float16 or bfloat16 for what is not integer
  include: []              # operator types, node names, module paths or patterns; empty means all
  exclude: []
  operators: []            # such as [{match: Gemm, mode: dynamic, per_channel: false}]
  rounding: compensated    # compensated, nearest
  bias_correction: true
  refine_samples: 256
  sensitivity: false
  # Set a budget, and get the fastest model that meets it on the tuning data.
  budget_drop: null
  budget_sqnr_db: null
  budget_speedup: null     # the most faithful model at least this much faster than float
  budget_mb: null          # the most faithful mix of 4- and 8-bit weights that fits this size
  profile: null            # a time table from `ptqflow profile`; null is the target's own
  tuning_share: 0.25
  tuning_seed: 0
  max_trials: 24
  max_seconds: null

# Your own scoring, each as file.py:function.
task:
  postprocess: null
  metric: null
  lower_is_better: false
  resamples: 200  # for your metric's interval; 0 gives it none

evaluate:
  latency_runs: 100
  threads: 1
  score: sqnr_db  # or metric: what a sweeper maximizes, on the tuning data
  runtime: auto         # the target's own if it is installed; or vendor, simulation
  runtime_python: null  # the python of another environment that has it
  runtime_samples: 16
  runtime_seconds: 300
  htp_arch: 73          # for target qnn: 68, 69, 73, 75, 79, 81
  soc_model: 0
  rknn_platform: rk3588  # for target rknn

export:
  max_drop: 2.0      # in the units of the task's metric; null lets any model through
  min_sqnr_db: 15.0  # applies unless labels can show a drop
  max_runtime_gap_db: 3.0    # between the target's own runtime and the simulation
  input_shapes: []           # fixes free sizes, such as [[1, 3, 224, 224]]
  fold_preprocessing: false  # the model takes uint8 pixels
  encrypt: false     # the password comes from PTQFLOW_PASSWORD
  tensorrt_tables: false
  tensorrt_version: 100001
  horizon: false
  horizon_march: bayes
  context_binary: false      # for target qnn, compiled for evaluate.htp_arch
  register: null     # a name in MLflow's model registry

tracking:
  enabled: true
  experiment: ptqflow
  samples: false  # true sends the report's pictures and texts to MLflow too
