# Detectors with the inputs and outputs of YOLOv5.
resize: letterbox
default_size: [640, 640]
size_rounding: nearest
antialias: false  # they are trained on images that OpenCV resized
decoder: yolov5
