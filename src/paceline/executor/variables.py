"""The variables of a step's graph. `executor.graph` shows them by these names."""

# Values, which operations take as arguments and return as results.
MICRO_BATCH_LOSS = "micro-batch loss"  # The `Loss` given to `accumulate`.
LOSS = "loss"  # The `Loss` given to `step`, or None.
CALL = "call"  # The name of the executor's method that ends the step.
COUNTS = "counts"  # The `LossNormalizer`, with what this rank's losses have averaged over so far.
LOSS_WEIGHTS = "loss weights"  # The `LossWeights` that seed the backward pass.
LOCAL_GRADIENTS = "local gradients"  # This rank's `LocalGradients`.
METADATA = "metadata"  # Every rank's `StepMetadata`.
JOINT_GRADIENTS = "joint gradients"  # The `JointGradients`, summed over the ranks.
OPTIMIZERS = "optimizers"  # Those whose `step` the executor calls.

# State that operations read or change in place.
PARAMETERS = "parameters"
OPTIMIZER_STATE = "optimizer state"
BUFFERS = "buffers"
TABLE_GRADIENTS = "table gradients"
TABLES = "tables"

# Every collective writes one of these, which gives a group's collectives one order on all ranks.
COLLECTIVES = "collectives"
BUCKET_COLLECTIVES = "bucket collectives"  # Those that overlap the backward pass.
