"""Entries go in, and come out with the labels that the user's files give them.

Read `attach` first for classes and transcripts, `box_files` for detection boxes, and `paired` for
masks, target images and depth maps. The other modules find or parse the files.
"""
