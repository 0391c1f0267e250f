# An autoscaling cluster on AWS, for `ray up cluster.yaml`. Change the lines marked CHANGE; see docs/clusters.md.
cluster_name: pulmo
auth_mode: token
max_workers: 24
upscaling_speed: 4.0
idle_timeout_minutes: 5

docker:
  image: pulmo-ray:0.1.0  # CHANGE: the Dockerfile's image, where your nodes can pull it. It pins every version.
  container_name: pulmo
  pull_before_run: true
  run_options:
    - --ulimit nofile=65536:65536
    - --env PULMO_CLOUD_IDENTITY=1  # Buckets are opened with the nodes' role, so no key is stored anywhere.
    - --env AWS_REGION=us-east-1  # CHANGE: the bucket's region.

# Every node pulls the image itself. CHANGE: your registry's host and region, or remove this for a public image.
initialization_commands:
  - aws ecr get-login-password --region us-east-1 | docker login --username AWS --password-stdin REGISTRY

provider:
  type: aws
  region: us-east-1  # CHANGE
  cache_stopped_nodes: false  # A stopped node would keep its copies of slides.

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  # It runs the command itself and takes no work, so that losing a spot node never loses the run.
  head:
    resources: {CPU: 0}
    node_config:
      InstanceType: m7i.2xlarge
      ImageId: ami-00000000000000000  # CHANGE: an Ubuntu image of your region, with Docker and the AWS CLI.
      IamInstanceProfile: {Name: pulmo-head}  # CHANGE: it needs your bucket and registry, EC2, and iam:PassRole for the workers' role.
      BlockDeviceMappings: &disk
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 300, VolumeType: gp3, Encrypted: true}}
  gpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 8, GPU: 1}
    node_config:
      InstanceType: g6e.2xlarge
      ImageId: ami-00000000000000000  # CHANGE: as the head's, with NVIDIA's driver 580 or newer and container toolkit.
      InstanceMarketOptions: &spot {MarketType: spot}
      IamInstanceProfile: &role {Name: pulmo-worker}  # CHANGE: a profile that may read and write your bucket, and pull the image.
      BlockDeviceMappings: *disk
  decode:
    min_workers: 0
    max_workers: 16
    resources: {CPU: 16}
    node_config:
      InstanceType: m7a.4xlarge
      ImageId: ami-00000000000000000  # CHANGE: the head's.
      InstanceMarketOptions: *spot
      IamInstanceProfile: *role
      BlockDeviceMappings: *disk

# Ray's defaults would install a nightly build, and open the dashboard on every address.
setup_commands: []
head_setup_commands: []
worker_setup_commands: []
head_start_ray_commands:
  - ray stop
  - >-
    ray start --head --port=6379 --object-manager-port=8076 --autoscaling-config=~/ray_bootstrap_config.yaml
    --dashboard-host=127.0.0.1 --disable-usage-stats
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379 --object-manager-port=8076 --disable-usage-stats
