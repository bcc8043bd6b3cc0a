# rankpool fit --config arrays --data.root images.npz
# Your own arrays, with the keys of MedMNIST or of Keras, trained as a folder of images is.
extends: folder
data: ArrayFile
