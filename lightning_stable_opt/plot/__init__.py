"""Drawing a logged run. matplotlib and TensorBoard are extras, imported only when they are needed."""
