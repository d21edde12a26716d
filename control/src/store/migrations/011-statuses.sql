-- Overrides `settled_state` while the sandbox is not cold. Pauses and wakes write this, because it has no index:
-- PostgreSQL then updates none of the table's indexes, which is most of the cost of such a write.
ALTER TABLE sandboxes ADD COLUMN unindexed_state TEXT;
