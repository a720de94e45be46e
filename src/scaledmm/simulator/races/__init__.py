"""Reports what a GPU could get wrong by timing, although the interpreters' one schedule gets it right.

Every operation takes effect as it is issued. What is checked is that nobody could have told: whoever touches its
registers or its shared memory must already know that it is complete. A warp learns that of its own operations by
waiting for their `Queue`, and of other warps' through a barrier. `Order` holds what each warp knows, as a vector clock.

An asynchronous instruction therefore needs three things:

1. A `Queue`, under which it loads, stores and writes registers. In PTX that is its rule's `queue`. On AMD it follows
   from the instruction's name, in `amd/counters.py`.
2. `Order.commit` where its group ends, and `Order.wait` where a warp waits for its groups.
3. Or, if it signals an mbarrier instead, `ptx.mbarriers.queue_of` and `ptx.mbarriers.complete_bytes`.
"""
