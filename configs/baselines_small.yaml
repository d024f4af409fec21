# A few candidates of each of the paper's grids, which take seconds.
logistic_regression:
  C: [0.01, 0.1, 1]
  solver: [lbfgs, liblinear]
  class_weight: [null, balanced]
svm:
  C: [0.05, 1]
  kernel: [linear, rbf]
  class_weight: [null, balanced]
random_forest:
  n_estimators: [10, 50]
  max_depth: [null, 10]
  class_weight: [null, balanced]
gradient_boosting:
  class_weight: [balanced, null]
  n_estimators: [10, 30]
  max_features: [log2]
