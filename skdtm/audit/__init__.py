"""Detection of erroneous cells in a table."""

from skdtm.audit._auditor import TableAuditor

__all__ = ["TableAuditor"]
