"""Communication between ranks.

`group` has the collectives on tensors, over `backends`. `scope` says which group a call spans, and
`reductions`, `concat`, `objects` and `turns` are the World's collectives on nested values.
`rendezvous` connects the ranks, and the `watchdog` ends a wait that cannot end well.
"""
