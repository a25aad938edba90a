"""Labels as people keep them: class folders, tables, boxes, masks and target pictures."""
