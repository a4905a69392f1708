# vitproof harden --data demo --recipes plain examples/my_recipe.yaml --out out
recipe: negative
negative:
  views: [examples/my_methods.py:shuffle_and_rotate]
diversity:
  attention: 0.1
  attention_measure: examples/my_methods.py:worst_pair
