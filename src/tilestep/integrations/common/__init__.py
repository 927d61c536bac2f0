"""What the adapters of every engine need. Nothing here knows an engine's names.

An adapter describes each layer (`layers`), and the `Policy` says whether we serve it. `Experts`, `Mixer` and `Decoder`
then run it through the public operators, and a `Tally` counts what was served and what was handed back.
"""
