"""Find the user's label files, and attach their labels to the listed samples.

Read `attach` first for classes and transcripts, `box_files` for detection boxes, and `paired` for
masks, target images and depth maps. The other modules find or parse the files.
"""
