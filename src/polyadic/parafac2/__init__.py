"""PARAFAC2: CP for samples whose rows shift or differ in number."""
