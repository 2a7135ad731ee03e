"""The pattern that a port follows, and the pairs that do not fit it.

Values say which tensor is which, but not whether it is in the right place. A converter treats
like tensors alike, so like pairs vote (`votes`) on one template of names (`templates`), one map of
layers (`layers`) and one transform (`transforms`, `axes`). Those modules say only who votes
together and on what. What is outvoted is a misfit. So is a pair where another tensor's name suits
clearly better (`suitability`), which shows even what every layer has wrong.

`tools/calibration/match.py` counts the misses and the false alarms on random ports.
"""
