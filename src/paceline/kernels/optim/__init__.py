"""The update rules of `torch.optim`, compiled. The executor, the parameter server and tables all use these.

- `registry`: the list of rules, and look-ups by name and by optimizer. A new rule is one line there.
- `base`: `UpdateRule`, which each rule implements, and `Update`, a rule with its hyperparameters.
- `sgd`, `adam`, `adagrad`, `rmsprop`: the rules.
- `settings`: hyperparameters as plain values that can be compared, sent and stored.
- `row_updates`: runs an `Update` on contiguous values, or on the rows that a sparse gradient names.
"""
