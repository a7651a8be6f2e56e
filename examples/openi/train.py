"""A PyTorch job as OpenI's users write one. It knows nothing of torchbucket.

The dataset is FashionMNIST.zip, holding FashionMNIST/raw/ as torchvision keeps it. A pretrained
checkpoint is optional. Start it with:

    torchbucket run --data obs://bucket/datasets --unpack --output obs://bucket/run train.py
"""

import argparse
import importlib.util
import os

import torch
from c2net.context import prepare, upload_output
from torch import nn
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

parser = argparse.ArgumentParser()
parser.add_argument("--epoch_size", type=int, default=5)
parser.add_argument("--batch_size", type=int, default=64)
parser.add_argument("--lr", type=float, default=0.002)


def find_device():
    """Returns the device, and how to take a step on it. Enflame's GCU has had three plug-ins."""
    name = "cuda" if torch.cuda.is_available() else "cpu"
    if importlib.util.find_spec("torch_dtu"):
        import torch_dtu.core.dtu_model as dm

        return dm.dtu_device(), lambda optimizer, *_: dm.optimizer_step(optimizer, barrier=True)
    if importlib.util.find_spec("torch_gcu"):
        import torch_gcu as gcu

        if hasattr(gcu, "gcu_device"):
            return gcu.gcu_device(0), lambda o, model, loss: gcu.optimizer_step(
                o, [loss], model=model
            )
        name = "gcu"
    return name, lambda optimizer, *_: optimizer.step()


def lenet():
    return nn.Sequential(
        *(nn.Conv2d(1, 6, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)),
    )


def latest_checkpoint(folder):
    paths = [top + "/" + name for top, _, names in os.walk(folder) for name in names]
    return max((path for path in paths if path.endswith(".pkl")), default=None)


def main():
    args = parser.parse_args()
    context = prepare()
    for folder in (context.dataset_path, context.pretrain_model_path, context.output_path):
        print(folder, os.listdir(folder))

    torch.manual_seed(0)
    device, take_step = find_device()
    root, to_tensor = context.dataset_path + "/FashionMNIST", transforms.ToTensor()
    train = DataLoader(datasets.FashionMNIST(root, True, to_tensor), args.batch_size, shuffle=True)
    test = DataLoader(datasets.FashionMNIST(root, False, to_tensor), 1000)
    model = lenet().to(device)
    optimizer = torch.optim.Adam(model.parameters(), args.lr)

    done = 0
    path = latest_checkpoint(context.output_path) or latest_checkpoint(context.pretrain_model_path)
    if path:
        checkpoint = torch.load(path, map_location="cpu")
        model.load_state_dict(checkpoint["model"])
        optimizer.load_state_dict(checkpoint["optimizer"])
        done = checkpoint["epoch"]
        print(f"Going on from epoch {done} of {path}")

    for epoch in range(done + 1, args.epoch_size + 1):
        for images, labels in train:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images.to(device)), labels.to(device))
            loss.backward()
            take_step(optimizer, model, loss)
        with torch.no_grad():
            right = sum((model(x.to(device)).argmax(1).cpu() == y).sum().item() for x, y in test)
        print(f"Epoch {epoch} on {device}: accuracy {right / len(test.dataset):.4f}")
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}
        torch.save(state, f"{context.output_path}/epoch{epoch:03}.pkl")
    upload_output()


if __name__ == "__main__":
    main()
