# Nested subsets of the training participants. The data needs at least 12. The report plots figures/learning_curve.
2 participants: {data.train_participants: 2}
4 participants: {data.train_participants: 4}
8 participants: {data.train_participants: 8}
12 participants: {data.train_participants: 12}
