version: v2
lint:
  use: [STANDARD, COMMENTS]
  # Services are named for what they are: ToolRuntime, Approvals, Audit.
  except: [SERVICE_SUFFIX]
