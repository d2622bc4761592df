"""The quota ledger: the sum over a project's live pods, plus reservations for pods on their way into etcd.

1. Validation reserves by pod UID. Each batch of one project's requests is one write, guarded by resourceVersion and
   judged against the spec in that same object. Nobody is admitted before it succeeds. (queue)
2. One accountant watches pods. One write sets the sum and retires the reservation of every UID it has seen. (recount)
3. The sum carries the pod resourceVersion it was counted at, and an older view never overwrites it. (View.is_behind)
4. The accountant relists on takeover and whenever it is behind. A list begun after reading a ledger may reset it.
5. The sum also carries its namespaces, spec generation and Lease. Admission waits until they are current, a deposed
   accountant's term is fenced off, and reservations follow a namespace that moves. (Ledger.is_current, recount)
6. A reservation expires after 60 s and two absent reads some seconds apart. (expiry)
7. One namespace/name counts once, at its largest. Nothing is retired by name. (Batch)
8. Releases are written at once, and a refusal waits 250 ms for one. (accountant, queue)
9. A ledger of a later format is never written, and its namespaces are not taken over. (queue, accountant)
"""
