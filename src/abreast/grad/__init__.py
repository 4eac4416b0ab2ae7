"""From each rank's weighted gradients to the batch's.

The `reducer` does it, over one bucket `layout`. The `tree` fixes the order of its sums, `overlap`
starts them during the backward pass, and `row_sparse` leaves out an embedding's unused rows.
"""
