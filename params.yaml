# Every setting of the pipeline. A key that you delete takes its default.
# docs/reference/settings.md lists the defaults and the valid values.

model:
  path: models/fashion.onnx  # A float .onnx file, an export folder, or hf://owner/repo[/file.onnx]
  pin: null                  # Inputs to replace by constants, such as {sr: 16000}
  states: null               # Outputs fed back as the next run's inputs, such as {stateN: state}
  language: null             # For a Whisper folder, a code such as en; null detects it
  max_new_tokens: null       # For an encoder-decoder's folder; null is 128, or 224 for Whisper

# Data is a folder, video, table, list or text file, glob, data.yaml, .npy or .npz file.
# Labels are a table, a COCO file, or a folder of YOLO files, masks or targets.
data:
  calibration: data/fashion/calibration  # Data to calibrate and fit weights on
  evaluation: data/fashion/evaluation    # Data to evaluate on; null splits the calibration data
  tuning: null              # Data for budgets and effort best; null holds out calibration samples
  classes: null             # A file of the model's class names; null sorts the class folders
  calibration_labels: null  # Null searches the usual places; none uses no labels
  evaluation_labels: null   # The same, for the evaluation data
  tuning_labels: null       # The same, for the tuning data
  label_offset: 0           # Added to class indices; 1 if the first class is background
  normalized: true          # False if arrays and dumps are raw pixels, to be preprocessed
  skip_broken: false        # Skip unusable files
  max_calibration: 512      # Sample limit, drawn evenly by class; null takes all
  max_evaluation: 5000      # The same, for evaluation
  max_tuning: 512           # The same, for tuning
  calibration_share: 0.5    # The fraction that calibrates, if evaluation is null
  seed: 0                   # Seeds the split and the sample limits

# Preprocessing: a name in conf/recipe/, or auto to read the model's config files.
recipe: fashion  # Null means auto, unless preprocess.function is set

# These override the recipe's fields. Null keeps the recipe's value.
preprocess:
  # squash stretches, then crops. For free input sizes, fit bounds the short and long side by size,
  # within bounds height and width, and closest scales least to match one side
  resize: null         # (crop | stretch | squash | letterbox | fit | within | closest | none)
  size: null           # [height, width] or one number; must match a fixed input size
  default_size: null   # Used if neither the model nor size gives one
  crop_fraction: null  # The fraction of the short side that crop keeps
  resize_to: null      # The size before cropping or padding
  pad_at: null         # Where a padded image lies (centre | top_left)
  pad_value: null      # The padding's pixel value, or mirror; mean normalizes to 0
  pad_multiple: null   # Pad free sizes to a multiple of this
  multiple_of: null    # Scale free sizes to a multiple of this
  # How scaled sides round; by default down for letterbox, fit and within, else nearest
  size_rounding: null  # (nearest | half_up | down | torchvision | transformers | transformers_up)
  interpolation: null  # The resampling filter (nearest | bilinear | bicubic | area | lanczos)
  antialias: null      # True resizes like Pillow, false like OpenCV
  color: null          # The colour channels (rgb | bgr | grey)
  background: null     # White fills transparent pixels; by default alpha is dropped
  layout: null         # The input's axis order (auto | nchw | nhwc)
  dump_layout: null    # The axis order of raw colour dumps (auto | nchw | nhwc)
  bit_depth: null      # Bits used by images deeper than 8; 32 means floats from 0 to 1
  divisor: null        # The input is (pixel / divisor - mean) / std
  mean: null           # One number, or one per channel
  std: null            # One number, or one per channel
  # How a detector's outputs become boxes
  decoder: null        # (none | yolox | yolov5 | yolov8 | end2end | detr | rtdetr)
  # Selects the metric; by default inferred from the model and labels
  # (classification | detection | segmentation | picture | depth | embedding | language | speech)
  task: null
  tokenizer: null      # A tokenizer.json, if not beside the model
  max_tokens: null     # Tokens per text; by default the model's limit, or 128 for language models
  sample_rate: null    # The audio sample rate; by default the model's
  standardize: null    # Give each recording mean 0 and variance 1
  function: null       # Your file.py:function, in place of the recipe

calibrate:
  providers: [auto]   # cpu, cuda or ONNX Runtime's provider names; auto prefers CUDA
  # Cross-layer equalization; auto where predicted to help, weights from the weights alone
  equalize: auto      # (auto | weights | none)
  smooth: auto        # SmoothQuant; auto where it is worth its time (auto | always | none)
  smooth_alpha: null  # SmoothQuant's alpha; null searches it for each input

# The hardware to quantize for
target: x86  # (x86 | x86-vnni | arm64 | web | tensorrt | npu | qnn | rknn | litert | openvino | openvino-vnni)

quantize:
  effort: standard             # Trades quantization time for accuracy (fast | standard | best)
  # How activation ranges are chosen
  method: mse                  # (minmax | average | percentile | entropy | mse)
  percentile: 99.999           # Where method percentile clips, at each end
  # auto chooses per layer; weights is weight-only; float is for half precision
  mode: auto                   # (auto | static | dynamic | weights | float)
  format: qdq                  # The ONNX representation (qdq | qoperator)
  per_channel: true            # One weight scale per output channel
  # The activations' type; auto is the target's
  activation_dtype: auto       # (auto | uint8 | int8 | uint16 | int16 | float8)
  activation_symmetric: false  # Centre activation ranges on zero
  # The weights' type; int4 needs mode weights
  weight_dtype: int8           # (int8 | uint8 | int4 | float8)
  weight_symmetric: true       # Centre weight ranges on zero
  block_size: null             # Input channels per scale, in mode weights; null is 32 for int4
  power_of_two: false          # Power-of-two scales, for target npu
  float_dtype: float32         # The type of unquantized layers (float32 | float16 | bfloat16)
  include: []                  # Quantize only these operator types, nodes, modules or patterns
  exclude: []                  # Keep these nodes in float
  operators: []                # Settings for some nodes, such as [{match: Gemm, mode: dynamic}]
  rounding: compensated        # Weight rounding; compensated is GPTQ (compensated | nearest)
  bias_correction: true        # Correct biases for the mean quantization error
  refine_samples: 256          # Limit on the calibration runs that fit weights
  sensitivity: false           # Rank layers by the error that each causes alone
  budget_drop: null            # Find the fastest model whose metric drops at most this
  budget_sqnr_db: null         # Find the fastest model with at least this output SQNR
  budget_speedup: null         # Find the most accurate model with this predicted speed-up
  budget_mb: null              # Find the most accurate 4- and 8-bit weight mix within this size
  profile: null                # A time table from `ptqflow profile`; null uses the target's
  tuning_share: 0.25           # The fraction of calibration samples held out for tuning
  tuning_seed: 0               # Seeds that split
  max_trials: 24               # Limit on tuning trials
  max_seconds: null            # Limit on tuning time; makes results depend on the machine

task:
  postprocess: null       # Your file.py:function, from outputs to predictions
  metric: null            # Your file.py:function that scores predictions against labels
  lower_is_better: false  # True if your metric is an error
  resamples: 200          # Bootstrap resamples for your metric's interval; 0 gives none

evaluate:
  latency_runs: 100      # Timed runs of each model; slow models stop early
  threads: 1             # Threads for the timed runs
  decoded_samples: 64    # The most samples on which a folder that decodes is judged
  score: sqnr_db         # What Optuna maximizes on the tuning data (sqnr_db | metric)
  # auto uses the target's runtime if installed; vendor requires it
  runtime: auto          # (auto | vendor | simulation)
  runtime_python: null   # The Python of another environment with that runtime
  runtime_samples: 16    # Limit on that runtime's runs
  runtime_seconds: 300   # That runtime's time limit
  htp_arch: 73           # For qnn, the HTP version: 68, 69, 73, 75, 79 or 81
  soc_model: 0           # For qnn, Qualcomm's chip number; 0 follows htp_arch
  rknn_platform: rk3588  # For rknn, the chip
  accelerator: ethos-u55-128  # For litert, the Ethos-U NPU that Vela compiles for

# The first four settings are the gate. Null switches a limit off.
export:
  max_drop: 2.0              # Refuse a larger drop in the task's metric, in its units
  min_sqnr_db: 15.0          # Refuse a lower output SQNR, unless labels can show a drop
  max_runtime_gap_db: 3.0    # Refuse a larger gap between the target's runtime and the simulation
  max_slowdown: 0.1          # Refuse a model this much slower than float, or than budget_speedup
  input_shapes: []           # Fix free sizes, such as [[1, 3, 224, 224]]
  fold_preprocessing: false  # Make the model take raw uint8 pixels
  integer_io: false          # Make a chip's model take and give integers
  encrypt: false             # Encrypt with the password in PTQFLOW_PASSWORD
  tensorrt_tables: false     # Add TensorRT calibration tables
  tensorrt_version: 100001   # Their TensorRT version; 100001 is 10.0.1
  horizon: false             # Add the files for Horizon's toolchain
  horizon_march: bayes       # Horizon's chip architecture
  context_binary: false      # For qnn, add a context binary for evaluate.htp_arch
  register: null             # A name in MLflow's model registry

tracking:
  enabled: true        # Log each evaluation to MLflow
  experiment: ptqflow  # The MLflow experiment's name
  samples: false       # Also send the data samples in reports and exports
