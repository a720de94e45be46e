/* Graphs, which both vendors have. A node keeps its arguments as they were when it was added. */

typedef struct Node {
  enum { EMPTY, KERNEL, COPY, FILL } kind;
  Launch launch;
  char *to, *from;
  size_t size, width; /* of a copy or a fill, and of the fill's pattern, in bytes */
  unsigned pattern;
  struct Node *earlier, **needs;
  size_t need_count, runs;
} Node;
typedef struct { Node *last; size_t runs; } Graph;

static int create_graph(Graph **out) { *out = calloc(1, sizeof(Graph)); return SUCCESS; }
static int instantiate_graph(Graph **out, Graph *graph) { NOTE("instantiate"); *out = graph; return SUCCESS; }

static int add_node(Node **out, Graph *graph, Node **needs, size_t count, Node node) {
  node.needs = memcpy(calloc(count + 1, sizeof(Node *)), needs, count * sizeof(Node *));
  node.need_count = count, node.earlier = graph->last;
  *(*out = graph->last = malloc(sizeof(Node))) = node;
  return SUCCESS;
}

static int add_empty_node(Node **out, Graph *graph, Node **needs, size_t count) {
  return add_node(out, graph, needs, count, (Node){EMPTY});
}

static int run_node(Node *node, size_t run) {
  if (node->runs == run) return SUCCESS;
  node->runs = run;
  for (size_t i = node->need_count; i--;) {
    int status = run_node(node->needs[i], run);
    if (status) return status;
  }
  if (node->kind == KERNEL) return run_launch(&node->launch);
  if (node->kind == COPY) return copy(node->to, node->from, node->size);
  if (!is_live(node->to, node->size)) return BROKEN(INVALID_VALUE, "a fill strays");
  for (size_t i = 0; i < node->size; i += node->width) memcpy(node->to + i, &node->pattern, node->width);
  return SUCCESS;
}

/* The last node goes first, after only those that it needs, so that a missing edge changes the result. */
static int launch_graph(Graph *graph) {
  int status = SUCCESS;
  NOTE("graph");
  graph->runs++;
  for (Node *node = graph->last; node && !status; node = node->earlier) status = run_node(node, graph->runs);
  NOTE("graph_end");
  return status;
}
