# DETR, exported for one fixed size. If you have its preprocessor_config.json, use recipe auto.
resize: stretch
default_size: [800, 800]
mean: [0.485, 0.456, 0.406]
std: [0.229, 0.224, 0.225]
decoder: detr
