# Megvii's YOLOX, exported without its box decoding.
resize: letterbox
default_size: [640, 640]
pad_at: top_left
antialias: false  # it is trained on images that OpenCV resized
color: bgr
divisor: 1
decoder: yolox
