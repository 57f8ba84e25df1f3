actions: allocate, consolidate, reclaim, preempt, reserve
