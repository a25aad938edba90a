# PaddleOCR's text detectors, which give each pixel's probability of being text.
resize: none
multiple_of: 32
antialias: false
color: bgr
mean: [0.5]
std: [0.5]
task: segmentation
