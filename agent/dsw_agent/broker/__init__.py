"""The scheduling rules as one pure state machine, with no I/O and no clock.

`machine.step(state, event, now)` changes the state and returns the effects to carry out. The
daemon drives it in real time, `forecast` runs a copy forward, and the tests simulate years of it.

    state, events, effects   the vocabulary
    planned                  what fits before a planned hold
    turns                    whose turn it is: what fits a window, and who shares a GPU
    queue                    a request, from its arrival until it is granted or dismissed
    slots                    a slot, from its grant until it ends
    controls                 hold, cancel and reload
    windows                  when to pause and when to resume
    answers                  what AMPerf's answers mean for a window
    restart                  continuing where the last daemon died
    gaps                     the record of gaps, and their budget
"""
