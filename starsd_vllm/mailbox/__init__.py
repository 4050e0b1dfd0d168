"""The mailbox step: drafting with the service's help, without ever blocking vLLM's host thread.

On a GPU, vLLM's host thread prepares the next step while this one runs. Copying a step's tokens to
the host, to send them to the service, would end that overlap. So three parties work through the
*mailbox*, a piece of host memory that all three can read and write:

- The **host** is the worker's thread in vLLM. It describes new requests and launches kernels. It
  never sees a step's tokens, and never waits.
- The **device** is the GPU. It posts each step's tokens, reads the service's guesses, and drafts.
- The **courier** is a process of its own. It sends the posted tokens to the service, and posts the
  guesses that come back.

The class `Device` runs on the host, and launches the device's kernels. The module `host` is for any
code on the CPU, including the courier's.

The device never depends on the courier. Without a guess it drafts from its own index, and it ends
every wait at a deadline by its own clock. vLLM verifies every draft. So a courier that is slow,
stopped or dead costs some speed, but cannot change the output or hang the engine.

The life of a request
---------------------
`Device.begin` gives the request's slot a new generation, and writes a description of the request to
the mailbox. The courier finds the description and makes a session. The device posts the prompt like
any other tokens, and once all of it has arrived, the courier opens the session at the service.
`Device.end` erases the description, and the courier then releases the session.

The life of a step
------------------
1. Host: `Device.propose` announces step n in the mailbox, queues the kernels below, and returns.
2. Device: once the target has sampled, `enter_kernel` adds the new tokens to the n-gram indexes.
3. Device: `exchange_kernel` looks for a guess that foresaw those tokens, and makes each request's
   *first draft* from that guess and the indexes. It posts the tokens and the drafts.
4. Courier: it polls, finds step n, and sends the tokens and the drafts to the service.
5. Device, only if the step may wait: `exchange_kernel` runs again. If enough drafts are missing,
   it spins until the courier releases the step or a deadline passes. Meanwhile the courier asks the
   service for those drafts, and posts the guesses. The kernel then makes and posts a *final draft*
   for each request that waited.
6. While the target verifies the drafts, the service guesses how each history will go on after the
   likely outcomes. The courier posts those guesses, and the wait rule for step n + 1. If the
   guesses foresee the outcome, step n + 1 has its drafts without a wait.

An engine that has a head of its own adds to this: see `beside_head`. An engine that has no service
runs the same kernels with no courier.

Where to read on
----------------
    layout             every word of the mailbox, and why none needs a lock. Read this first.
    host               reads and writes those words on the CPU, for the host and for the courier
    device             the host's side of a step, which launches the kernels
    exchange_kernels   the device's side of a step, and its wait
    courier            the courier's side of a step, and the feed of shared answers
    __main__           the courier's process
    supervisor         starts the courier, and replaces it if it dies
    beside_head        the drafter beside a head, with `head_kernels` and `edits`
    self_check         tries the kernels and the shared memory at start-up

Nothing in this package imports vLLM.
"""
