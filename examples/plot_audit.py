"""
Detect erroneous cells
======================

Three errors are injected into a table of patients: a shifted decimal point, a misspelled category
and a cholesterol value that is plausible alone but inconsistent with the patient's other features.
:class:`~skdtm.TableAuditor` reports them with their expected values.
"""

import matplotlib.pyplot as plt
from sklearn.datasets import load_diabetes

from skdtm import TableAuditor
from skdtm.plotting import AuditDisplay

patients = load_diabetes(as_frame=True, scaled=False).data
patients = patients.rename(columns={"s1": "cholesterol", "s2": "ldl", "s3": "hdl"})
patients["sex"] = patients["sex"].map({1: "first", 2: "second"})
patients.loc[7, "bmi"] *= 10
patients.loc[20, "sex"] = "frist"
patients.loc[20, "cholesterol"] += 100

auditor = TableAuditor().fit(patients)
print(auditor.report(patients).to_string())
_, ax = plt.subplots(figsize=(8, 4), layout="constrained")
AuditDisplay.from_estimator(auditor, patients, row=20, n_features=2, ax=ax)
plt.show()
