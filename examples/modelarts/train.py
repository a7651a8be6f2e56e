"""A MindSpore job as ModelArts' users write one. It knows nothing of torchbucket.

--data_url holds train/ and test/ with Fashion-MNIST's idx files, decompressed. See
docs/guides/cloud-jobs.md for its environment. Start it with:

    torchbucket run train.py --data_url obs://bucket/fashion --train_url obs://bucket/run
"""

import argparse
import os

import mindspore as ms
import moxing as mox
import numpy as np
from mindspore import dataset, nn, train

parser = argparse.ArgumentParser()
parser.add_argument("--data_url", required=True)
parser.add_argument("--train_url", required=True)
parser.add_argument("--device_target", default="CPU", choices=["Ascend", "GPU", "CPU"])
parser.add_argument("--epoch_size", type=int, default=5)
parser.add_argument("--keep_checkpoint_max", type=int, default=2)
parser.add_argument("--work_dir", default="/cache")


def copy_folder(source, target):
    try:
        mox.file.copy_parallel(source, target)
        print(f"Copied {source} to {target}")
    except Exception as error:
        print(f"Could not copy {source} to {target}: {error}")


def batches(folder, shuffle):
    images = dataset.FashionMnistDataset(folder, shuffle=shuffle, num_parallel_workers=1)
    steps = [
        dataset.vision.Resize(32),
        dataset.vision.Rescale(1 / 255, 0),
        dataset.vision.HWC2CHW(),
    ]
    images = images.map(steps, "image", num_parallel_workers=1)
    images = images.map(dataset.transforms.TypeCast(ms.int32), "label", num_parallel_workers=1)
    return images.batch(64)


def lenet():
    return nn.SequentialCell(
        *(nn.Conv2d(1, 6, 5, pad_mode="valid"), nn.ReLU(), nn.MaxPool2d(2, 2)),
        *(nn.Conv2d(6, 16, 5, pad_mode="valid"), nn.ReLU(), nn.MaxPool2d(2, 2), nn.Flatten()),
        *(nn.Dense(400, 120), nn.ReLU(), nn.Dense(120, 84), nn.ReLU(), nn.Dense(84, 10)),
    )


def main():
    args = parser.parse_args()
    data_dir, train_dir = args.work_dir + "/data", args.work_dir + "/output"
    os.makedirs(train_dir, exist_ok=True)
    copy_folder(args.data_url, data_dir)

    ms.set_device(args.device_target)
    ms.set_context(mode=ms.GRAPH_MODE)
    network = lenet()
    loss = nn.SoftmaxCrossEntropyWithLogits(sparse=True, reduction="mean")
    optimizer = nn.Adam(network.trainable_params(), 0.002)
    model = train.Model(network, loss, optimizer, metrics={"accuracy"})
    data = batches(data_dir + "/train", shuffle=True)
    saving = train.CheckpointConfig(
        save_checkpoint_steps=data.get_dataset_size(), keep_checkpoint_max=args.keep_checkpoint_max
    )
    model.train(args.epoch_size, data, [train.ModelCheckpoint("lenet", train_dir, saving)])
    print(f"accuracy {model.eval(batches(data_dir + '/test', shuffle=False))['accuracy']:.4f}")

    image = ms.Tensor(np.zeros((1, 1, 32, 32), np.float32))
    ms.export(network, image, file_name=train_dir + "/lenet", file_format="MINDIR")
    ms.export(network, image, file_name=train_dir + "/lenet", file_format="ONNX")
    copy_folder(train_dir, args.train_url)


if __name__ == "__main__":
    main()
