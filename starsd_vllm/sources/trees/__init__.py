"""Drafts a tree of guesses for each session. The draft model and the EAGLE head both use it.

Why the service looks ahead
---------------------------
An engine needs its next draft as soon as its target has verified the last one. If the service began
only then, the engine would wait for a round trip and for k passes of the draft model. So the
service works while the target verifies. It does not know the step's *outcome* yet, which is the
accepted part of the draft and then one token of the target's own. It therefore drafts what would
follow each of the likeliest outcomes, and sends all of that to the engine in advance.

Trunk and branches
------------------
A *guess* is one continuation of a session's history. The *trunk* is the likeliest one. A *branch*
follows the trunk up to some position, its *fork*, and takes one of the runners-up there. Here k is
3, and the engine is verifying the draft "a b c":

    history - a - b - c - d - e - f - g   trunk:  the target accepts all, and adds d
              |       |
              |       +-- D - m - n - o   branch: the target accepts all, and adds D
              |
              +-- B - p - q - r           branch: the target accepts a, and says B in place of b

Positions count from 0 at "a". So "B" forks at position 1, and "D" at position 3. A fork at position
0 bets that the target rejects the whole draft. Each guess goes on for up to k tokens after the
outcome that it bets on, and those are the next draft. The engine's draft may differ from the trunk,
since its own drafter has a say. Branches then start only up to the first difference.

When the outcome arrives
------------------------
The guess that foresaw the outcome becomes the trunk, less the tokens that are now history, and all
others are dropped. After the outcome "a B", the trunk is "p q r". The engine finds the same tokens
in the guesses that it was sent, so it need not wait. If no guess foresaw the outcome, the trunk
starts again from nothing, and the engine may decide to wait for it.

What a row is worth
-------------------
A *pass* is one run of the model. A *row* of a pass adds one token to one guess, or reads a chunk of
a prompt. Drafts that an engine waits for go first, then prompts, and then look-ahead, in order of

    gain * chance * need / work

    gain    2 for a branch. For the trunk it grows from 1 to 3 over the first two tokens.
    chance  that all of the guess's tokens so far are right, which is their confidences' product
    need    from 0 to 1: how much the model can add to the engine's own n-gram drafts
    work    the row's time, in the unit of `sources/estimate.py`

Between engines, that value is also multiplied by the engine's weight and divided by its recent
usage. A pass stops taking look-ahead when it is full, or when the next row is worth much less than
those that it has.

Where to change the rules
-------------------------
    which branch is next, and where     `guesses.best_fork` and `guesses.MIN_BRANCH_CHANCE`
    the last position for a fork        `guesses.num_fork_positions`
    how many branches there may be      `state.MAX_BRANCHES`
    how long a branch gets              `guesses.start_branch`
    what a row is worth                 `queues._trunk_value` and `queues._branch_value`
    how much look-ahead a pass takes    `scheduler._may_look_ahead` and `scheduler.schedule`

`queues._joint_value` repeats the loop of `best_fork`, to count the branches that are yet to start,
so if you change that loop, change both. `MIN_BRANCH_CHANCE` has no copy there. A position that gets
no branch must still be multiplied into `prefix_chance`. Keep `MAX_BRANCHES` below
`mailbox.layout.NUM_GUESS_ROWS`, or an engine drops the extra guesses.

The files
---------
    source.py        `TreeSource`, which the service calls. Start reading here.
    state.py         the arrays that hold all sessions, guesses and rows
    sessions.py      opens, updates and closes sessions, and writes their guesses for a reply
    guesses.py       starts branches, and applies an outcome to the tree
    queues.py        values each session's next row, and queues the session by that value
    scheduler.py     takes the next pass's rows from the queues
    passes.py        turns rows into the model's inputs, and its candidates into guessed tokens
    shared_noise.py  ranks the candidates of a sampled request with its target's own noise
    lists.py         the linked lists of which the queues are made

All but `source.py` and `state.py` are loops that numba compiles. They allocate nothing.
"""
