from ckptfast.arguments import plain_metrics as plain_metrics
from ckptfast.arguments import whole_number as whole_number
