"""Checks a merged model against its inputs, as transformers and PEFT load them.

Nothing here shares names, settings or arithmetic with the planner, or it would share its mistakes.
`interface` imports no library. `run` has the functions, and imports torch, transformers and PEFT.
"""
