"""Negative views and diversity regularization in the Hugging Face Trainer: `fit(model, dataset)`.

`model` is a ViTForImageClassification. The functional API takes only tensors, so it works with any model.
"""

import torch
import transformers

from vitproof import diversity, losses, patches


class HardeningTrainer(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        images, labels = inputs["pixel_values"], inputs["labels"]
        negative_views = patches.rotate(images, self.model.config.patch_size)
        # DistributedDataParallel expects one forward pass per step, so concatenate images and negative_views.
        outputs = model(pixel_values=torch.cat([images, negative_views]), output_hidden_states=True)
        logits, negative_logits = outputs.logits.chunk(2)
        patch_tokens = outputs.hidden_states[-1][: len(images), 1:]
        loss = torch.nn.functional.cross_entropy(logits, labels)
        loss = loss + losses.uniform(negative_logits) + 0.5 * diversity.cosine(patch_tokens).mean()
        return (loss, {"logits": logits}) if return_outputs else loss


def collate_batch(samples):
    return dict(zip(("pixel_values", "labels"), torch.utils.data.default_collate(samples), strict=True))


def fit(model, dataset, epochs=3, lr=1e-4):
    arguments = transformers.TrainingArguments(
        num_train_epochs=epochs, learning_rate=lr, save_strategy="no", report_to="none"
    )
    trainer = HardeningTrainer(model, arguments, train_dataset=dataset, data_collator=collate_batch)
    # compute_loss returns a batch mean, which the Trainer must scale under gradient accumulation.
    trainer.model_accepts_loss_kwargs = False
    trainer.train()
