"""Labels as people keep them: class folders, tables, boxes, masks and target pictures."""

from ptqflow.data.labels.written import with_label_text

__all__ = ["with_label_text"]
